"""What is settled before anything is deployed."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from bfdet_ray import BFDetError, ask_llm, load_config
from bfdet_ray.cli import main
from bfdet_ray.config.labelling import CPU_LLM, GPU_LLM
from bfdet_ray.llm import service
from bfdet_ray.llm.arguments import ServiceArguments, pin_llm
from bfdet_ray.llm.listening import KEY_VARIABLE, key_digest
from bfdet_ray.runtime.capacity import Capacity
from bfdet_ray.runtime.hub import pin

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("key", ["", "short"])
def test_another_address_needs_a_key(key, monkeypatch, capsys):
    monkeypatch.setenv(KEY_VARIABLE, key)
    monkeypatch.setattr("bfdet_ray.llm.serving.connect", None)
    assert main(["serve", "llm", "--host", "0.0.0.0"]) == 1
    assert f"needs a key of 16 characters or more in {KEY_VARIABLE}" in capsys.readouterr().err
    assert bool(key_digest("::1")) == bool(key)


@pytest.mark.parametrize("file", sorted(ROOT.glob("cluster/serve_llm*.yaml")), ids=lambda file: file.name)
def test_a_serve_file_is_valid_and_on_loopback(file):
    config = ServeDeploySchema(**yaml.safe_load(file.read_text()))
    [app] = config.applications
    assert app.import_path == f"{service.__name__}:{service.application.__name__}"
    assert ServiceArguments(**app.args).max_replicas > 1 and config.http_options.host == "127.0.0.1"


def test_the_llms_own_gpus_come_first_and_vllm_needs_its_environment(monkeypatch):
    monkeypatch.setenv(service.VLLM_PYTHON, sys.executable)
    assert service.placement("vllm", Capacity(8, 0, 8, llm_gpus=2))["resources"] == {"bfdet_llm": 1}
    assert service.placement("transformers", Capacity(8, 1, 8)) == {"gpu": True, "threads": 1, "resources": {}}
    with pytest.raises(BFDetError, match="vllm needs a GPU"):
        service.placement("vllm", Capacity(8, 0, 8))
    monkeypatch.delenv(service.VLLM_PYTHON)
    with pytest.raises(BFDetError, match=service.VLLM_PYTHON):
        service.placement("vllm", Capacity(8, 1, 8))


def test_the_config_names_the_model_and_its_engine():
    paper, small = (load_config(ROOT / f"configs/{name}.yaml").llm for name in ("ov_lvis/base", "lvis_small"))
    assert (paper.model, paper.engine, small.model, small.engine) == (GPU_LLM, "vllm", CPU_LLM, "transformers")
    assert pin(CPU_LLM) == pin_llm(CPU_LLM, "vllm")


def test_a_bad_schema_is_refused_before_any_work(tmp_path):
    with pytest.raises(BFDetError, match=r"schema is not valid.*colour"):
        ask_llm(None, "{text}", {"type": "colour"}, cache=tmp_path)


def test_the_gateway_imports_nothing_that_vllms_environment_lacks():
    check = "import sys, bfdet_ray.llm.service; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert {"boto3", "hotcoco", "inflect", "open_clip", "skimage", "timm", "torch"}.isdisjoint(loaded)
