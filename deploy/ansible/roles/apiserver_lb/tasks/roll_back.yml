---
# Gives a node what the survey found on it.
- name: Put the BGP passwords back
  ansible.builtin.command:
    argv: [mv, "{{ item }}", "{{ item | regex_replace('(peer-[0-9]+)[^/]*$', '\\1') }}"]
    removes: "{{ item }}"
  loop: "{{ apiserver_lb_password_backups }}"

- name: Go back to the earlier agent
  when: apiserver_lb_present_form | length > 0
  block:
    - name: Use its lbctl
      ansible.builtin.set_fact:
        apiserver_lb_lbctl: "{{ apiserver_lb_node.lbctl if apiserver_lb_node.has_lbctl else apiserver_lb_lbctl }}"

    - name: Start it
      vars:
        apiserver_lb_start_form: "{{ apiserver_lb_present_form }}"
        apiserver_lb_start_text: "{{ apiserver_lb_node[apiserver_lb_present_form] }}"
      ansible.builtin.import_tasks: start.yml

    - name: Put back what this run set aside
      ansible.builtin.command:
        argv: [mv, "{{ apiserver_lb_aside }}/{{ item }}", "{{ apiserver_lb_manifests }}/"]
        removes: "{{ apiserver_lb_aside }}/{{ item }}"
      loop: "{{ apiserver_lb_replaced }}"

    - name: Wait for it to be ready again
      when: apiserver_lb_seen.ready | default(false)
      ansible.builtin.import_tasks: await.yml

- name: Go back to what ran before apiserver-lb
  when: apiserver_lb_present_form | length == 0
  vars:
    apiserver_lb_successors: "{{ apiserver_lb_replaced }}"
  block:
    - name: Put it back
      ansible.builtin.import_tasks: put_back.yml

    - name: Take eBPF out of the path
      ansible.builtin.import_tasks: cleanup.yml
