import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from tasks import train

import upside

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own_encoder.py", "compiled_env.py", "own_algorithm.py"])
def test_the_example_learns(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "The agent learned" in capsys.readouterr().err


@pytest.mark.slow
def test_the_exported_file_drives_the_warehouse_without_upside():
    warehouse = f"{EXAMPLES}/inventory_env.py:Inventory-v0"
    agent = train(warehouse, "a2c", settings={"deterministic": True}, steps=2000, eval_episodes=2)
    upside.export(agent, "agent.onnx", warehouse)
    arguments = ["agent.onnx", "inventory_env:Inventory-v0", str(2**30)]
    command = [sys.executable, "-X", "importtime", EXAMPLES / "run_onnx.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(done.stdout) == pytest.approx(agent.verdict.agent.returns[0])
    assert not {"upside", "jax"} & set(done.stderr.split())


@pytest.mark.slow
def test_an_encoder_named_in_text_must_be_given_again_to_load():
    warehouse = f"{EXAMPLES}/inventory_env.py"
    agent = upside.train(
        f"{warehouse}:Inventory-v0",
        "a2c",
        settings={"encoder": f"{EXAMPLES}/own_encoder.py:PerProduct"},
        baseline=f"{warehouse}:heuristic",
        steps=1,
        eval_episodes=2,
        out="run",
    )
    assert -5e5 < agent.verdict.yardsticks["baseline"].mean < -3e5
    assert upside.export(agent, "agent.onnx") == 600
    with pytest.raises(upside.UsageError, match="its own encoder, PerProduct"):
        upside.load("run")
