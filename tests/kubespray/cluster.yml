---
# This directory stands for a checkout of kubespray, so that the linter can load our wrapper playbooks.
- name: Stand for kubespray
  hosts: all
  tasks: []
