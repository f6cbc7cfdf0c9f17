import os

import pytest


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs code in the kernel, and returns the printed text and the final state of each display."""
    jupyter_client = pytest.importorskip("jupyter_client", reason="a kernel needs the [notebook] extra")
    folder = tmp_path_factory.mktemp("kernel")
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "socket"))
    no_simulator = {"MEGAC_CUDA_LIBRARY": str(folder / "none")} if "MEGAC_CUDA_LIBRARY" in os.environ else {}
    manager.start_kernel(cwd=folder, env=os.environ | no_simulator, extra_arguments=["--HistoryManager.enabled=False"])
    client = manager.blocking_client()

    def run(code, interrupt_at=None):
        shown, printed = {}, []

        def note(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                printed.append(content["text"])
                if interrupt_at and interrupt_at in content["text"]:
                    manager.interrupt_kernel()
            elif "data" in content:
                shown[content.get("transient", {}).get("display_id", "result")] = content["data"]

        reply = client.execute_interactive(code, output_hook=note, timeout=900, stop_on_error=False)["content"]
        assert reply.get("ename") == (interrupt_at and "KeyboardInterrupt"), "\n".join(reply.get("traceback", []))
        return "".join(printed), shown

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
