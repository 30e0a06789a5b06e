# Qwen3 on vLLM, on nodes that run cluster/Dockerfile's image: `serve deploy cluster/serve_llm_gpu.yaml`.
# Jobs with the same llm.model find it by themselves. It has been built, but never launched on a GPU.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # On any other, it starts only with a key in BFDET_LLM_API_KEY in the head node's environment.
  port: 8000
applications:
  - name: bfdet-llm
    route_prefix: /v1
    import_path: bfdet_ray.llm.service:application
    runtime_env:
      py_executable: /opt/vllm/bin/python
    args:
      model: Qwen/Qwen3-8B
      engine: vllm
      resources: {bfdet_llm: 1}
      min_replicas: 0  # An idle service gives its node back.
      max_replicas: 2
