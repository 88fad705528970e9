---
# The release tarball, on the machine that runs Ansible. Required.
apiserver_lb_tarball: ""
apiserver_lb_image: localhost/apiserver-lb:0.2.0
# An OCI archive of that image, on the machine that runs Ansible. Without one the image is pulled.
apiserver_lb_image_archive: ""
# This is `auto` or `off`: whether the clients of the `kubernetes` Service get failover and drains too.
apiserver_lb_pods: auto
# Cordoning a control-plane node drains its apiserver, and uncordoning it undoes that and rebalances.
apiserver_lb_drain_on_cordon: false
# Any other flags of `apiserver-lb run`.
apiserver_lb_extra_args: []
# Seconds that each check may take.
apiserver_lb_timeout: 120
# Lets uninstall.yml take the VIP from a worker that has no former proxy to go back to.
apiserver_lb_clients_moved: false
# This is `systemd`, `static-pod` or `auto`, which keeps a node's form and gives a new node the unit.
apiserver_lb_form: auto
# A run may take these VIPs, each as ADDR:PORT, from a node that serves them.
apiserver_lb_drop_vips: []
# These settings of kubespray's have no counterpart, and may go without one.
apiserver_lb_ignored_settings: []
