# The LLM on CPUs, as a service that outlives a job: `serve deploy cluster/serve_llm.yaml`.
# Jobs with the same llm.model find it by themselves. docs/llm.md lists the `args`.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # On any other, it starts only with a key in BFDET_LLM_API_KEY in the head node's environment.
  port: 8000
applications:
  - name: bfdet-llm
    route_prefix: /v1
    import_path: bfdet_ray.llm.service:application
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      threads: 2
      max_replicas: 4
