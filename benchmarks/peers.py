"""Installing the peers from PyPI, each into an environment of its own."""

import subprocess
import sys

import platformdirs
from commands import ROOT

PEERS = platformdirs.user_cache_path("upside") / "peers"
_ENVIRONMENTS = ["gymnasium[box2d,mujoco]", "vizdoom", "opencv-python-headless"]
PACKAGES = {
    "SB3": ["stable-baselines3", "sb3-contrib", *_ENVIRONMENTS],
    "SBX": ["sbx-rl", *_ENVIRONMENTS],
    "Rejax": ["rejax==0.1.3", "gymnax==0.0.9", "evosax"],
}


def peer_command(home, peer, threads, work, gpu=False):
    """Return the command line of a peer's side of some work, installing the peer if need be."""
    peer = "Rejax" if peer == "evosax" else peer
    folder = home / (f"{peer}-gpu" if gpu else peer)
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        packages = PACKAGES[peer] + ["jax[cuda13]"] * (gpu and peer == "Rejax")
        subprocess.run([folder / "bin/pip", "install", "-q", "--compile", *packages], check=True)
        (folder / "installed").touch()
    script, *more = ["compiled_peers.py"] if peer == "Rejax" else ["baselines.py", peer, threads]
    return [folder / "bin/python", ROOT / "benchmarks/sides" / script, *more, *work.split()]
