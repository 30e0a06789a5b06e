"""Check the files in cluster/ against the schemas that no dependency of this project holds.

    python benchmarks/cluster_schemas.py [--crds KUBERAY/ray-operator/config/crd/bases] [--pods VERSION] [--dockerfile]

--crds takes a folder of KubeRay's definitions. --pods checks the pod templates against that version of Kubernetes, and
needs `pip install kubernetes-validate`. --dockerfile needs npx. tests/cluster checks the rest.
"""

from __future__ import annotations

import argparse
import subprocess
from pathlib import Path
from typing import Any

import jsonschema
import yaml

CLUSTER = Path(__file__).parents[1] / "cluster"
RESOURCES = {"rayjob.yaml": "rayClusterSpec", "rayservice.yaml": "rayClusterConfig"}


def strict(schema: Any) -> Any:
    """A definition lets unknown keys pass, so a misspelt one would."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: strict(value) for key, value in schema.items() if key in ("items", "additionalProperties")}
    if "properties" in schema:
        inner["properties"] = {name: strict(value) for name, value in schema["properties"].items()}
        inner["additionalProperties"] = bool(schema.get("x-kubernetes-preserve-unknown-fields"))
    return schema | inner


def check_definition(resource: dict[str, Any], folder: Path) -> None:
    group, version = resource["apiVersion"].split("/")
    definition = yaml.safe_load((folder / f"{group}_{resource['kind'].lower()}s.yaml").read_text())
    (served,) = (each for each in definition["spec"]["versions"] if each["name"] == version)
    jsonschema.Draft4Validator(strict(served["schema"]["openAPIV3Schema"])).validate(resource)


def check_pods(cluster: dict[str, Any], version: str) -> None:
    import kubernetes_validate

    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, version, strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--crds", type=Path)
    parser.add_argument("--pods", metavar="VERSION")
    parser.add_argument("--dockerfile", action="store_true")
    arguments = parser.parse_args()
    if not any(vars(arguments).values()):
        parser.error("give at least one check")
    for name, key in RESOURCES.items():
        resource = yaml.safe_load((CLUSTER / name).read_text())
        if arguments.crds:
            check_definition(resource, arguments.crds)
            print(f"{name} passes KubeRay's definition")
        if arguments.pods:
            check_pods(resource["spec"][key], arguments.pods)
            print(f"the pods of {name} pass the schema of Kubernetes {arguments.pods}")
    if arguments.dockerfile:
        subprocess.run(["npx", "--yes", "dockerfile-utils@0.16.3", "lint", CLUSTER / "Dockerfile"], check=True)
        print("the Dockerfile passes dockerfile-utils")


if __name__ == "__main__":
    main()
