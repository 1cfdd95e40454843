# A server image with an export in it. Build it beside the folder that `tune export` wrote:
#   docker build --build-arg SERVER=your/vllm-or-sglang-image -t tuned -f Dockerfile .
# SERVER must have the AITER that the export was made for. The image does not need tune.
ARG SERVER
FROM ${SERVER}

COPY export /opt/tuned
# Compiles the modules that the rows need, for each GPU model in the export. It needs no GPU.
RUN bash /opt/tuned/build.sh

ENV VLLM_ROCM_USE_AITER=1 SGLANG_USE_AITER=1
# Give the server's whole command to `docker run`, as in: vllm serve MODEL --tensor-parallel-size 8
ENTRYPOINT ["bash", "-c", "source /opt/tuned/apply.sh && exec \"$@\"", "--"]
