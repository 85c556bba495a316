# NOT BUILT: no container engine was at hand, so this file is untested.
#
#   docker build -f deploy/Dockerfile -t gorgon .
#   docker run --gpus all --shm-size 1g -p 50051:50051 -e GORGON_TOKEN gorgon \
#     mpirun -np 8 --bind-to none gorgon serve --model ORG/NAME --grpc 0.0.0.0:50051

FROM nvidia/cuda:13.0.0-devel-ubuntu24.04 AS build
COPY . /source
RUN /source/deploy/build.sh -DGORGON_CUDA=ON -DGORGON_TESTS=OFF && /source/deploy/package.sh /packages

FROM nvidia/cuda:13.0.0-runtime-ubuntu24.04
COPY --from=build /packages/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb && rm -rf /tmp/*.deb /var/lib/apt/lists/*
USER ubuntu
EXPOSE 50051
CMD ["gorgon", "--help"]
