# Matrix factorisation: an embedding for each column of data.ids, under a user's vector
name: recommender
width: 16
