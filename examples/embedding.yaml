# Texts in, embeddings out. `make demo` runs this file, which is the same as
#   enginetune tune hf://sentence-transformers/all-MiniLM-L6-v2 --samples sentences.txt --metric cosine --max-drop 0.01
apiVersion: enginetune.dev/v1alpha1
kind: TuningJob
metadata:
  name: embedding
spec:
  model:
    uri: hf://sentence-transformers/all-MiniLM-L6-v2
  inputs:
    samples: {uri: sentences.txt}
  accuracy:
    # On sentences that the search never saw, the mean cosine with the original's embeddings has to be 0.99.
    task: {metric: cosine, maxDrop: 0.01}
  budget:
    time: 90s
