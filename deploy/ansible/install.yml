---
# Installs apiserver-lb, migrates from nginx, haproxy or kube-vip, upgrades, and follows changes to the inventory.
- name: Put the programs and the image on every node
  hosts: kube_control_plane:kube_node
  become: true
  gather_facts: true
  any_errors_fatal: true
  gather_subset: ["!all", "!min", network]
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: prepare

- name: Switch one node, and then the rest in batches
  hosts: kube_node:kube_control_plane
  become: true
  gather_facts: false
  any_errors_fatal: true
  serial: "{{ apiserver_lb_serial | default([1, '20%']) }}"
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: main

- name: Publish the VIP in Calico's ConfigMap
  hosts: kube_control_plane[0]
  become: true
  gather_facts: false
  any_errors_fatal: true
  vars:
    apiserver_lb_calico: publish
  tasks:
    - name: Run the role
      ansible.builtin.import_role:
        name: apiserver_lb
        tasks_from: calico
