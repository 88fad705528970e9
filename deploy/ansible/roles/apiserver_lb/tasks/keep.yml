---
# Undoes put_back.yml.
- name: Note that the agent changes
  ansible.builtin.set_fact:
    apiserver_lb_differs: true

- name: Set the former proxy aside again
  ansible.builtin.command:
    argv: [mv, "{{ apiserver_lb_manifests }}/{{ item }}", "{{ apiserver_lb_aside }}/"]
    removes: "{{ apiserver_lb_manifests }}/{{ item }}"
  loop: "{{ apiserver_lb_successors | reject('in', ['kube-vip.yml'] | intersect(apiserver_lb_node.manifests)) | list }}"

- name: Start the agent again
  vars:
    apiserver_lb_start_form: "{{ apiserver_lb_present_form }}"
    apiserver_lb_start_text: "{{ apiserver_lb_node[apiserver_lb_present_form] }}"
  ansible.builtin.import_tasks: start.yml

- name: Wait for it to be ready
  when: apiserver_lb_seen.ready | default(false)
  ansible.builtin.import_tasks: await.yml
