stages:
  preflight:
    desc: Check params.yaml, and fingerprint the code so that an upgrade reruns stages.
    cmd: hffsl stage preflight
    always_changed: true
    deps:
      - data
    outs:
      - artifacts/code:
          cache: false
          persist: true
    meta:
      workspace_format: 3
  validate:
    desc: List, hash and decode each image once; check the index with Great Expectations.
    cmd: hffsl stage validate
    deps:
      - artifacts/code/validate
      - data
    params:
      - image
      - validate
    outs:
      - artifacts/listing.parquet:
          persist: true
      - reports/rejected.csv:
          persist: true
      - reports/data_docs.html:
          persist: true
  split:
    desc: Assign class roles, and split the images into support set and queries.
    cmd: hffsl stage split
    deps:
      - artifacts/code/split
      - artifacts/listing.parquet
    params:
      - seed
      - split
      - pretrain.choose_epoch
    outs:
      - artifacts/split.parquet:
          persist: true
      - artifacts/base_support.parquet:
          persist: true
      - artifacts/val_samples.parquet:
          persist: true
  pretrain:
    desc: Learn the embedding on the base classes.
    cmd: hffsl stage pretrain
    deps:
      - artifacts/code/pretrain
      - artifacts/base_support.parquet
      - artifacts/val_samples.parquet
    params:
      - seed
      - image
      - pretrain
    outs:
      - artifacts/pretrained
      - reports/curves/pretrain.csv
  imprint:
    desc: Select the network, and append the novel classes.
    cmd: hffsl stage imprint
    deps:
      - artifacts/code/imprint
      - artifacts/pretrained
      - artifacts/split.parquet
    params:
      - imprint
      - finetune.tune
      - finetune.hallucinate.count
    outs:
      - artifacts/imprinted
      - artifacts/network_selection.json:
          persist: true
  finetune:
    desc: Tune the network, or the class weights alone, on the novel support images.
    cmd: hffsl stage finetune
    deps:
      - artifacts/code/finetune
      - artifacts/imprinted
      - artifacts/split.parquet
    params:
      - seed
      - imprint
      - finetune
    outs:
      - artifacts/finetuned
      - reports/curves/finetune.csv
  evaluate:
    desc: Score both models, select the better one as the candidate, audit the data, and report.
    cmd: hffsl stage evaluate
    deps:
      - artifacts/code/evaluate
      - artifacts/imprinted
      - artifacts/finetuned
      - artifacts/split.parquet
      - artifacts/listing.parquet
      - reports/rejected.csv
    params:
      - split.shots
      - pretrain.pretrained
      - imprint
      - finetune.tune
      - evaluate
    outs:
      - artifacts/candidate
      - artifacts/results.parquet
      - reports/curves/accuracy_by_classes.csv
      - reports/plots
      - reports/samples
      - reports/curves/accuracy_by_shots.csv
      - reports/audit.csv
      - reports/per_class.csv
      - reports/report.html
    metrics:
      - reports/metrics.json:
          cache: false
  promote:
    desc: Log the run, register the candidate, and move the champion if it passes the gate.
    cmd: hffsl stage promote
    deps:
      - artifacts/candidate
      - artifacts/results.parquet
      - reports/metrics.json
    params:
      - promote
    always_changed: true
plots:
  - Pretraining:
      x: step
      y:
        reports/curves/pretrain.csv: loss
  - Fine-tuning:
      x: step
      y:
        reports/curves/finetune.csv: loss
  - Accuracy against the number of classes:
      x: classes
      y:
        reports/curves/accuracy_by_classes.csv:
          - imprinted
          - finetuned
      y_label: top-1 (%)
  - reports/plots
