"""What can be controlled: Gymnasium environments, MuJoCo models, plants and linear systems."""
