---
namespace: apiserver_lb
name: kubespray
version: 0.2.0
description: Puts apiserver-lb in the place of kubespray's nginx, haproxy and kube-vip
readme: README.md
authors: [The apiserver-lb authors]
license: [Apache-2.0, MIT]
tags: [infrastructure, networking]
# These links find the role for a playbook that is run by its path. A collection finds its own.
build_ignore: [playbooks/roles, playbooks/parts/roles, .ansible-lint]
