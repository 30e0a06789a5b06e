from functools import partial

import pytest
import torch

from bfdet_ray import BFDetError, cluster_check, load_config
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


def test_a_node_that_lacks_a_local_path_is_named(cluster, photos, tmp_path):
    config = load_config(None, [f"data.images={photos}"])
    check = partial(cluster_check._reach_storage, config, {"data.images": f"{tmp_path}/elsewhere"}, {})
    with pytest.raises(BFDetError, match=f"storage {ON_A_NODE}it does not see the driver's data.images"):
        cluster_check._on_each("storage", check, [{}])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a node whose CUDA does not work")
def test_a_node_whose_cuda_does_not_work_is_named(cluster):
    with pytest.raises(BFDetError, match=f"operators {ON_A_NODE}.*(CUDA|NVIDIA)"):
        cluster_check._on_each("operators", partial(cluster_check._run_operators, True, False), [{}])


def test_an_llm_whose_answers_are_all_cut_off_fails(photos, tmp_path):
    with (
        fake_llm(lambda _: completion(("Let me think", "length"))) as llm,
        pytest.raises(BFDetError, match="no usable answer"),
    ):
        cluster_check._check_llm(Run(settings(photos, tmp_path, llm)), str(tmp_path))
