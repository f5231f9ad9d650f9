"""The file that `turntape run` adds to PIPECAT_SETUP_FILES, so that every worker is recorded."""

from pipecat.pipeline.worker import PipelineWorker

from turntape.observer.attach import attach


async def setup_pipeline_worker(worker: PipelineWorker) -> None:
    attach(worker)
