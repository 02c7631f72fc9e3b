"""What the docker, podman and kubernetes backends share: `docker run` arguments, their policy, and setup scripts."""
