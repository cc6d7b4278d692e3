# Two targets, which compose.yaml runs together: see docs/serving.md.
#   worker:  the full stack. The locked torch has CUDA, so a GPU needs only `--gpus all`.
#   serving: `hffsl serve` alone, with the CPU build of torch.
FROM python:3.14-slim AS base
ENV VENV=/opt/hffsl PATH=/opt/hffsl/bin:$PATH PYTHONUNBUFFERED=1
# Any user id may run the images, so that files in a mounted workspace keep their owner.
RUN useradd --uid 1000 hffsl && install --directory --mode 1777 /home/hffsl /workspace

FROM base AS builder
ENV UV_NO_CACHE=1
RUN apt-get update \
    && apt-get install --yes --no-install-recommends make \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY Makefile .python-version requirements.lock ./

FROM builder AS worker-dependencies
RUN make worker-dependencies

FROM builder AS serving-dependencies
COPY requirements-serving.txt ./
RUN make serving-dependencies

FROM builder AS package
COPY pyproject.toml README.md LICENSE ./
COPY flows flows
COPY src src
RUN make package

# hffsl is a separate layer in both targets, so that a code change reuses the dependency layers.
FROM base AS serving
COPY --from=serving-dependencies /opt/hffsl /opt/hffsl
COPY --from=package /opt/hffsl/bin/hffsl /opt/hffsl/bin/
COPY --from=package /opt/hffsl/lib /opt/hffsl/lib
ENV HOME=/home/hffsl USER=hffsl
USER hffsl
WORKDIR /workspace
EXPOSE 8000
# A non-loopback host requires HFFSL_TOKEN.
CMD ["hffsl", "serve", "--host", "0.0.0.0"]

FROM base AS worker
# torch.compile builds its CUDA launchers with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=worker-dependencies /opt/hffsl /opt/hffsl
COPY --from=package /opt/hffsl/bin/hffsl /opt/hffsl/bin/
COPY --from=package /opt/hffsl/lib /opt/hffsl/lib
ENV HOME=/home/hffsl USER=hffsl
USER hffsl
WORKDIR /workspace
CMD ["hffsl", "run"]
