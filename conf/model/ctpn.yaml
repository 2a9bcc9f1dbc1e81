# The Connectionist Text Proposal Network (Tian et al., 2016)
name: ctpn
backbone: resnet18
max_pool: false
width: 64
hidden: 128
pretrained: null
