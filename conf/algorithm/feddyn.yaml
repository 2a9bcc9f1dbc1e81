# A dynamic regulariser that aligns the clients' optima (Acar et al., 2021)
name: feddyn
alpha: 0.01
