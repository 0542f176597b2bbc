import runpy
from pathlib import Path

import pytest

import upside

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("name", ["own_encoder.py", "compiled_env.py"])
def test_the_example_learns(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "The agent learned" in capsys.readouterr().err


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
    with pytest.raises(upside.UsageError, match="its own encoder, PerProduct"):
        upside.load("run")
