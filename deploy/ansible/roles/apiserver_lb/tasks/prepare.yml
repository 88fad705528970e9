---
- name: Check the inventory
  ansible.builtin.assert:
    quiet: true
    that: "{{ item.that }}"
    fail_msg: "{{ item.otherwise }}"
  loop:
    - that: loadbalancer_apiserver_type | default('nginx') == 'apiserver-lb'
      otherwise: "Set loadbalancer_apiserver_type: apiserver-lb, or kubespray will put its own proxy back."
    - that: loadbalancer_apiserver_localhost | default(loadbalancer_apiserver is not defined) | bool
      otherwise: "Set loadbalancer_apiserver_localhost: true, or kubespray will not point kubelet at apiserver-lb."
    - that: not (apiserver_lb_floating and kube_vip_bgp_enabled | default(false) | bool and not kube_vip_enabled | default(false) | bool)
      otherwise: apiserver-lb does not speak BGP. Keep kube-vip for kube_vip_address.
    - that: apiserver_lb_image_archive | length > 0 or apiserver_lb_image is not match('localhost/')
      otherwise: Set apiserver_lb_image to where you pushed the image, or set apiserver_lb_image_archive.
    - that: apiserver_lb_tarball | length > 0
      otherwise: Set apiserver_lb_tarball to the release tarball.
  loop_control:
    label: "{{ item.that }}"

- name: Make the directories
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: u+rwx
  loop: ["{{ apiserver_lb_bin }}", "{{ apiserver_lb_manifests }}", "{{ apiserver_lb_aside }}"]

- name: Put lbctl and apiserver-lb on the node
  ansible.builtin.unarchive:
    src: "{{ apiserver_lb_tarball }}"
    dest: "{{ apiserver_lb_bin }}"
    include: [apiserver-lb, lbctl]

- name: Load the image from an archive
  when: apiserver_lb_image_archive | length > 0
  block:
    - name: Copy the archive
      ansible.builtin.copy:
        src: "{{ apiserver_lb_image_archive }}"
        dest: "{{ apiserver_lb_aside }}/image.tar"
        mode: "0600"
      register: apiserver_lb_archive

    - name: Import it
      ansible.builtin.command: ctr --namespace k8s.io images import {{ apiserver_lb_archive.dest | quote }}
      environment:
        PATH: "{{ apiserver_lb_bin }}:/usr/bin:/bin"
      changed_when: apiserver_lb_archive is changed

# Before kubespray has run there is no crictl, and kubelet pulls the image when it starts.
- name: Pull the image
  when: apiserver_lb_image_archive | length == 0
  ansible.builtin.command:
    argv: ["{{ apiserver_lb_bin }}/crictl", pull, "{{ apiserver_lb_image }}"]
    removes: "{{ apiserver_lb_bin }}/crictl"
  changed_when: false
