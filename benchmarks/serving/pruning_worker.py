"""vLLM's CPU runner leaves out the one line with which its GPU runner switches pruning on."""

from vllm.v1.worker.cpu_worker import CPUWorker


class PruningWorker(CPUWorker):
    def load_model(self, *args, **kwargs) -> None:
        super().load_model(*args, **kwargs)
        self.model_runner.is_multimodal_pruning_enabled = True
