FROM debian:12
# torch.compile needs g++ and Python's headers. The driver comes from the host.
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends \
    ca-certificates curl g++ git make python3-dev python3-venv
RUN useradd --create-home runner
WORKDIR /home/runner
ARG RUNNER_ARCHIVE
RUN curl --fail --location "$RUNNER_ARCHIVE" | tar -xz && bin/installdependencies.sh \
    && chown -R runner .
USER runner
CMD ./config.sh --unattended --ephemeral --labels gpu --url "$REPOSITORY_URL" \
    --token "$RUNNER_TOKEN" && exec ./run.sh
