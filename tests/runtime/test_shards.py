from functools import partial
from pathlib import Path

import pytest
import ray.data

from bfdet_ray import BFDetError, load_config
from bfdet_ray.runtime.capacity import NOT_LLM
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import _numbers, map_shards


def test_a_stage_resumes_at_the_shard(cluster, tmp_path):
    def work(broken, shard):
        if shard == broken:
            raise BFDetError("cut short")
        with Path(tmp_path, "calls").open("a") as calls:
            calls.write(str(shard))
        return (shard, "done")

    index, folder = Stage("key", "", {"shard_sizes": [1] * 5}), str(tmp_path / "stage")
    with Run(load_config(None, [f"output={tmp_path}/run", "data.images=photos"])) as run:
        with pytest.raises(BFDetError, match="cut short"):
            list(map_shards(run, "work", index, partial(work, 4), folder))
        finished = {file.stem[-1] for file in Path(folder).glob("*.json")}
        results = list(map_shards(run, "work", index, partial(work, None), folder))
    assert sorted(results) == [[shard, "done"] for shard in range(5)]
    assert finished and all((tmp_path / "calls").read_text().count(shard) == 1 for shard in finished)


def test_only_the_stages_own_datasets_avoid_the_llms_nodes(cluster):
    assert _numbers([0]).context.execution_options.label_selector == NOT_LLM
    assert not ray.data.DataContext.get_current().execution_options.label_selector
