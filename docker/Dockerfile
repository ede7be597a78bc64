# From the project's root: docker build -f docker/Dockerfile -t gpupool .
# BASE is Debian 12, or an image made from it.
ARG BASE=debian:bookworm-slim

FROM $BASE AS build
WORKDIR /src
# The tools come first, so that their layer outlasts changes to the source.
COPY tools/setup.sh tools/
RUN bash -euc 'source tools/setup.sh; need_build_tools; need_packages dpkg-dev file'
COPY . .
RUN cmake -B build -G Ninja -DGPUPOOL_BUILD_TESTS=OFF \
    && cmake --build build \
    && cpack --config build/CPackConfig.cmake -B build/package

FROM $BASE AS installed
# Not RUN --mount, whose contents podman's cache ignores: a rebuild would keep the old package.
COPY --from=build /src/build/package/gpupool_*.deb /tmp/gpupool.deb
# The ids are fixed because the manifests, and clients that want the socket, give them as numbers.
# A new volume takes its owner and its files from the image, so the folders are left empty.
RUN groupadd --gid 7411 gpupool \
    && useradd --uid 7411 --gid 7411 --home-dir /nonexistent --shell /usr/sbin/nologin gpupool \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get upgrade -y -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends /tmp/gpupool.deb \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin /tmp/gpupool.deb /etc/gpupool \
    && install -d -o gpupool -g gpupool /etc/gpupool /run/gpupool \
    && install -d -o gpupool -g gpupool -m 0700 /run/gpupool-vault
# XDG_RUNTIME_DIR makes /run/gpupool/gpupool.sock the default socket, whatever flags are given.
# NVIDIA_VISIBLE_DEVICES is left unset: with it, every pod of this image would get every GPU.
ENV XDG_RUNTIME_DIR=/run \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 7411:7411

# A client's image, made with --target example.
FROM build AS build-example
RUN cc -O2 -Wall -Wextra -Iclient/include docker/example/map.c -Lbuild/lib -lgpupool -o /map-example

FROM installed AS example
COPY --from=build-example /map-example /usr/local/bin/
ENTRYPOINT ["map-example"]

FROM installed AS daemon
VOLUME /run/gpupool
EXPOSE 7411
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m \
    CMD ["gpupool", "health", "--server", "unix:/run/gpupool/gpupool.sock", "--timeout", "3s"]
ENTRYPOINT ["gpupoold"]
