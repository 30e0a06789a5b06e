"""Labelling's object prompts: the running service, beside one `generate` for each on the same model."""

import json

from benchmarks.speed.table import Line, sized
from bfdet_ray import LlmConfig
from bfdet_ray.method.prompts import object_chat

REQUESTS, LOOPED, SAMPLES = 5, 4, 3
SCENES = "kitchen", "street", "park", "office", "beach", "farm", "airport"


def lines(bench):
    sizes, known, llm = bench.sizes(REQUESTS), bench.classes["known"], LlmConfig()
    chats = [object_chat(SCENES[n % len(SCENES)], [known[n % len(known)]], 5) for n in range(sizes[1] + 1)]
    looped = bench.looped(sizes[1], LOOPED)
    # A file, since a command's argument cannot hold many prompts.
    (file := bench.output / "chats.json").write_text(json.dumps(chats))
    shared = {"model": bench.llm, "file": file, "n": SAMPLES}
    shared["sampling"] = {"temperature": llm.temperature, "top_p": llm.top_p, "max_tokens": llm.max_tokens}
    service = bench.program(f"{bench.llm} served, {sizes}", "llm_service:ask", sizes=sizes, **shared)
    plain = bench.program(f"{bench.llm} in a loop, {looped}", "llm_loop:ask", count=looped, **shared)
    note = (
        f"{bench.llm} in float32, {SAMPLES} samples a request, without loading or a first request. A request's "
        f"answers had {service.value:.0f} tokens from the service and {plain.value:.0f} from the loop."
    )
    ours, theirs = [service.span(1), service.span(2)], [plain.steady(count) for count in sizes]
    yield Line("Ask the LLM service", sized(sizes, "requests"), ours, 5, "transformers loop", theirs, note)
