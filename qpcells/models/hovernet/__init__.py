"""HoVer-Net (Graham et al. 2019): the network, its targets and loss, and its watershed."""
