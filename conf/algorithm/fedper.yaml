# A shared body and personal heads (Arivazhagan et al., 2019)
name: fedper
head: null
