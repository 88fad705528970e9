---
# This is for a node that kubespray has reset, so nothing on it needs the API any more.
- name: Survey the node
  ansible.builtin.import_tasks: survey.yml

- name: Check that kubespray has reset it
  ansible.builtin.assert:
    quiet: true
    that: apiserver_lb_node.kubelet_server | length == 0 or ansible_check_mode
    fail_msg: This node is still in the cluster, so it keeps apiserver-lb. Let kubespray reset it, or use uninstall.yml.

- name: Stop the agent
  ansible.builtin.import_tasks: stop.yml

- name: Remove the rest
  ansible.builtin.import_tasks: remove.yml
