# A GitHub Actions runner with this machine's GPUs, for one job: see docs/releasing.md.
services:
  runner:
    build:
      context: .
      args:
        RUNNER_ARCHIVE: ${RUNNER_ARCHIVE:?the URL of the Linux runner's .tar.gz}
    environment:
      REPOSITORY_URL: ${REPOSITORY_URL:?the repository's URL}
      RUNNER_TOKEN: ${RUNNER_TOKEN:?a registration token}
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu, compute, utility] }
