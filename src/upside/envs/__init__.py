"""Opening, checking and stepping environments. Importing this registers SwingUp-v0."""

import gymnasium

gymnasium.register("SwingUp-v0", "upside.envs.compiled.swing_up:make", max_episode_steps=1000)
