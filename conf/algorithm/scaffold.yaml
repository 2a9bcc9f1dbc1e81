# Control variates that correct the clients' drift (Karimireddy et al., 2020)
name: scaffold
