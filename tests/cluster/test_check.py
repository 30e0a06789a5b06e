from functools import partial

import pytest
import ray
import torch

from bfdet_ray import BFDetError, cluster_check, load_config
from bfdet_ray.runtime import nodes
from bfdet_ray.runtime.run import Run
from tests.fake_llm import completion, fake_llm, listing

ON_A_NODE = r"check failed on the node \S+ \(127.0.0.1\): "


def settings(photos, output, llm):
    return load_config(None, [f"data.images={photos}", f"output={output}", f"llm.url={llm.url}", "llm.model=any"])


def test_a_sound_cluster_passes_every_check_and_its_scratch_files_are_removed(cluster, photos, tmp_path):
    with fake_llm(listing("kitchen, street", "cup")) as llm:
        lines = cluster_check.check_cluster(settings(photos, tmp_path, llm))
    assert [line.partition(":")[0] for line in lines] == ["storage", "operators", "all-reduce", "LLM"]
    assert lines[-1] == "LLM: any answered kitchen, street"
    assert not list(tmp_path.glob("cache/*"))


def test_a_node_that_does_not_share_the_output_is_named(cluster, photos, annotations, tmp_path, monkeypatch):
    given = f"data.images={photos} data.annotations={annotations} output={tmp_path} stages=s3://bucket/stages"
    config = load_config(None, given.split())
    assert nodes.local_paths(config).keys() == {"output", "data.images"}
    assert nodes._other_nodes() == []
    monkeypatch.setattr(nodes, "_other_nodes", lambda: [nodes.on_node(ray.nodes()[0])])
    nodes.check_local_paths(config)
    assert not list(tmp_path.iterdir())

    def on_a_node_with_a_folder_of_its_own(*arguments, on_each=nodes.on_each):
        next(tmp_path.iterdir()).unlink()
        return on_each(*arguments)

    monkeypatch.setattr(nodes, "on_each", on_a_node_with_a_folder_of_its_own)
    with pytest.raises(BFDetError, match=f"storage {ON_A_NODE}it does not see the driver's output: use S3"):
        nodes.check_local_paths(config)


def test_a_cluster_with_no_worker_yet_is_asked_for_one(monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {}}])
    assert [place["num_cpus"] for place in nodes._other_nodes()] == [1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a node whose CUDA does not work")
def test_a_node_whose_cuda_does_not_work_is_named(cluster):
    with pytest.raises(BFDetError, match=f"operators {ON_A_NODE}.*(CUDA|NVIDIA)"):
        nodes.on_each("operators", partial(cluster_check._run_operators, True, False), [{}])


def test_an_llm_whose_answers_are_all_cut_off_fails(photos, tmp_path):
    with (
        fake_llm(lambda _: completion(("Let me think", "length"))) as llm,
        pytest.raises(BFDetError, match="no usable answer"),
    ):
        cluster_check._check_llm(Run(settings(photos, tmp_path, llm)), str(tmp_path))
