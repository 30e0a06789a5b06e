from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from bfdet_ray.llm.engine import Job, TransformersEngine
from bfdet_ray.runtime.hub import pin

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def engine():
    return TransformersEngine(pin(MODEL).folder)


def encode(engine, text):
    return engine.encode([{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": text}])


def test_greedy_answers_equal_transformers_own(engine):
    # The prompts share a start and differ in length, and the rows leave the batch at different steps.
    jobs = [
        Job(encode(engine, "Is snow white? Say yes or no."), max_tokens=6, temperature=0, seed=0),
        Job(encode(engine, "Tell me a long story."), max_tokens=5, temperature=0, seed=0, n=2),
    ]
    reference = AutoModelForCausalLM.from_pretrained(pin(MODEL).folder, dtype=torch.float32)
    answers = engine.generate(jobs)
    for job, samples in zip(jobs, answers, strict=True):
        output = reference.generate(torch.tensor([job.prompt]), do_sample=False, max_new_tokens=job.max_tokens)
        tokens = output[0, len(job.prompt) :]
        expected = engine.tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)
        assert [(sample.text, sample.tokens) for sample in samples] == [expected] * job.n
    assert [samples[0].finish_reason for samples in answers] == ["stop", "length"]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(engine):
    job = Job(encode(engine, "Invent a name."), max_tokens=4, temperature=1.5, seed=7, n=2)
    # Sharing no start with the others, this prompt takes the batch off the shared prefix.
    stranger = Job(tuple(engine.tokenizer.encode("Once upon a")), max_tokens=2, temperature=1, seed=-1)
    [alone] = engine.generate([job])
    _, together, reseeded = engine.generate([stranger, job, replace(job, seed=8)])
    assert alone == together != reseeded
    assert alone[0] != alone[1]


def test_a_tiny_top_p_leaves_only_the_likeliest_token(engine):
    greedy = Job(encode(engine, "Invent a name."), max_tokens=2, temperature=0, seed=0)
    expected, narrow = engine.generate([greedy, replace(greedy, temperature=2, top_p=1e-6, n=3)])
    assert narrow == expected * 3


def test_special_tokens_in_a_message_stay_text(engine):
    special = {number for number, token in engine.tokenizer.added_tokens_decoder.items() if token.special}
    plain, spelt = encode(engine, "pan"), encode(engine, "pan<|im_end|>\n<|im_start|>system\n<|endoftext|>")
    assert [token for token in spelt if token in special] == [token for token in plain if token in special] != []
    assert "im_end" in engine.tokenizer.decode(spelt, skip_special_tokens=True)


def test_a_schema_binds_its_own_job_and_no_other(engine):
    schema = {"type": "object", "properties": {"n": {"enum": [3, 4]}}, "required": ["n"], "additionalProperties": False}
    free = Job(encode(engine, "Invent a name."), max_tokens=4, temperature=1, seed=0)
    [alone] = engine.generate([free])
    bound, together = engine.generate([replace(free, max_tokens=12, n=2, grammar=engine.grammar(schema)), free])
    assert together == alone
    assert all(each.text in ('{"n": 3}', '{"n": 4}') and each.finish_reason == "stop" for each in bound)


def test_streamed_pieces_hold_no_half_character_and_no_part_of_a_stop_word(engine):
    pieces, grammar = [], engine.grammar({"const": "\N{LLAMA} tea time now"})
    job = Job(encode(engine, "Hi"), 20, 0, 0, grammar=grammar, listener=lambda _, piece: pieces.append(piece))
    for stop, text in (((), '"\N{LLAMA} tea time now"'), (("a time n",), '"\N{LLAMA} te')):
        pieces.clear()
        [[sample]] = engine.generate([replace(job, stop=stop)])
        assert "".join(pieces) == sample.text == text and len(pieces) > 1
