---
# kubespray's bootstrap sets this in the same way, so that it wins over the inventory.
bin_dir: /opt/bin
