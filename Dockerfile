# docker build --tag stepwell .                          The server and the stepwell command.
# docker build --tag stepwell-worker --target worker .   The Fashion-MNIST example.

# Debian 12, or a relative with the same package names.
ARG BASE=debian:12-slim

FROM $BASE AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      g++ cmake ninja-build ccache pkg-config dpkg-dev file \
      libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc libabsl-dev \
      librocksdb-dev libhwy-dev prometheus-cpp-dev libcli11-dev libtomlplusplus-dev libspdlog-dev \
      nlohmann-json3-dev libxxhash-dev libssl-dev zlib1g-dev libboost-dev libeigen3-dev \
      libcbor-dev libzstd-dev rapidjson-dev libcurl4-openssl-dev
# Given a checkout's path and locale, and its ccache as a volume, the build reuses its objects.
ARG SOURCE_DIR=/src
ARG LANG
WORKDIR $SOURCE_DIR
COPY . .
RUN cmake --preset release \
      -DSTEPWELL_BUILD_TESTS=OFF -DSTEPWELL_BUILD_BENCH=OFF -DSTEPWELL_NATIVE_EXAMPLES=OFF \
    && bash -c 'source scripts/lib/common.sh && build_preset release' \
    && cpack --config build/CPackConfig.cmake -B build \
    && mkdir /out && cp build/stepwell_*.deb build/bin/fashion-mnist deploy/bin/stepwell-healthcheck /out

FROM scratch AS programs
COPY --from=build /out /

FROM $BASE AS runtime
# A new named volume takes its owner from the folder that it covers.
RUN --mount=type=bind,from=programs,target=/mnt \
    useradd --uid 10001 --user-group --home-dir /var/lib/stepwell --shell /usr/sbin/nologin stepwell \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends /mnt/stepwell_*.deb \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && install /mnt/stepwell-healthcheck /usr/bin/ \
    && install -d -o stepwell -g stepwell /secrets /secrets/server /secrets/worker /secrets/admin /secrets/metrics

FROM runtime AS worker
RUN apt-get update && apt-get install --yes --no-install-recommends dataset-fashion-mnist \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=programs /fashion-mnist /usr/bin/
USER 10001:10001
ENTRYPOINT ["fashion-mnist"]

FROM runtime AS server
# The server refuses these addresses until it is given TLS and tokens, or STEPWELL_INSECURE=true.
ENV STEPWELL_LISTEN=0.0.0.0:7450 STEPWELL_ADMIN=0.0.0.0:7451 STEPWELL_DATA_DIR=/var/lib/stepwell
USER 10001:10001
VOLUME /var/lib/stepwell
EXPOSE 7450 7451
HEALTHCHECK --interval=5s --timeout=5s --start-period=10m CMD ["stepwell-healthcheck"]
ENTRYPOINT ["stepwell-server"]
