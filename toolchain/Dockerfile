# The exporter, with every version pinned. `scripts/container.sh` builds and runs it; see docs/android.md.
# The base must be Debian or Ubuntu, with Python 3.11 or later in its packages.
ARG BASE_IMAGE=debian:12.11-slim

# `--build-context wheels=FOLDER` replaces this stage with wheels to prefer, such as torch's CPU build.
FROM scratch AS wheels
COPY toolchain/requirements.txt /

FROM ${BASE_IMAGE}

# The two arm64 packages are for `kilnlm android --output`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates python3 python3-venv libc6-arm64-cross libstdc++6-arm64-cross \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/kilnlm \
    && useradd --create-home --uid 1000 kilnlm
ENV PATH=/opt/kilnlm/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# The secret `ca` is optional: the certificates of a proxy that has its own authority.
COPY toolchain/requirements.txt /opt/source/
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && pip install --no-deps --find-links /wheels -r /opt/source/requirements.txt

ARG IREE_VERSION=3.14.0
COPY pyproject.toml README.md /opt/source/
COPY kilnlm /opt/source/kilnlm
COPY exporter /opt/source/exporter
COPY toolchain/kilnlm_toolchain /opt/source/toolchain/kilnlm_toolchain
COPY runtime /opt/source/runtime
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && pip install --find-links /wheels -c /opt/source/requirements.txt /opt/source \
        "iree-base-compiler==${IREE_VERSION}" "iree-base-runtime==${IREE_VERSION}"

# The caller may run it under a user id of its own, which has neither a name nor a home here.
ENV USER=kilnlm HOME=/tmp
USER kilnlm
WORKDIR /data
ENTRYPOINT ["kilnlm"]
CMD ["--help"]
