# A stand-in for a device: Linux and sshd, and nothing else. compose.yaml puts its keys in /keys.
FROM debian:12-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && mkdir -p /run/sshd \
    && useradd --create-home --password '*' edge

CMD ["/usr/sbin/sshd", "-D", "-e", "-h", "/keys/host", \
     "-o", "AuthorizedKeysFile=/keys/id.pub", "-o", "PasswordAuthentication=no"]
