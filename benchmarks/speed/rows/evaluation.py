"""Scoring boxes and masks on made-up validation sets, from reading the stored predictions to the metrics."""

from benchmarks.speed.table import Line, sized

# The reference's name, the small size, and the set. The objects of a photo are as many as in the real files.
CASES = {
    "COCO": ("pycocotools", 100, {"classes": 80, "objects": 7, "detections": 100, "lvis": False}),
    "LVIS": ("lvis", 50, {"classes": 1203, "objects": 12, "detections": 300, "lvis": True}),
}


def lines(bench):
    for name, (reference, small, case) in CASES.items():
        sizes, ours, theirs = bench.sizes(small), [], []
        for count in sizes:
            key, folder = f"{name}, {count} photos", bench.output / f"{name}-{count}"
            stages = bench.program(f"make {key}", "evaluation:write", folder=folder, images=count, **case).value
            for traces, evaluator in ((ours, "fast"), (theirs, "reference")):
                traces.append(bench.program(f"{key}, {evaluator}", "evaluation:score", evaluator=evaluator, **stages))
        same = [each.value for each in ours] == [each.value for each in theirs]
        note = f"made-up boxes and masks, {case['detections']} a photo; without imports. "
        note += "The metrics were equal." if same else "**The metrics differed.**"
        ours, theirs = ([each.span(0) for each in traces] for traces in (ours, theirs))
        yield Line(f"Evaluate on {name}", sized(sizes, "photos"), ours, 10, reference, theirs, note, same)
