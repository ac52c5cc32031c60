# Deployments for a work pool; docs/operations.md explains them. Where the worker runs:
#
#   REELTUNE_WORKSPACE=/path/to/workspace prefect deploy --all --prefect-file prefect.yaml
name: reeltune

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $REELTUNE_WORKSPACE }}"

deployments:
  - name: nightly
    entrypoint: reeltune.flows.pipeline.pipeline
    work_pool: &pool
      name: reeltune
    schedules:
      - cron: 0 2 * * *
        timezone: UTC
    # A run that comes due during a long training is dropped; the next one takes in its changes.
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW

  - name: grid
    entrypoint: reeltune.flows.sweep.sweep
    work_pool: *pool
    concurrency_limit:
      limit: 1
      collision_strategy: ENQUEUE
