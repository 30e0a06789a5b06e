# The LLM as a service that outlives a job: `serve deploy cluster/serve_llm.yaml`.
# A job on the head node then uses it with llm.url=http://127.0.0.1:8000/v1.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: llm
    route_prefix: /
    import_path: bfdet_ray.llm.service:application
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      threads: 2
    deployments:
      - name: ChatService
        ray_actor_options:
          num_cpus: 0  # A job on the same node asks for all its CPUs, and would wait for ever.
