# A packaged model on a base image of your own. A CPU agent is static, so any Linux base will do.
#   docker build --build-arg MODEL=classifier-server:dev --build-arg BASE=debian:12-slim - < own-base.Dockerfile
ARG MODEL
ARG BASE=debian:12-slim
FROM ${MODEL} AS model

FROM ${BASE}
COPY --from=model /model /model
USER 65532:65532
ENV EDGESHIP_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["/model/agent"]
CMD ["serve"]
