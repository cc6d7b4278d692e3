seed: 0                     # Seeds the split and the training

image:                      # How every image is decoded, in training and in prediction
  size: 32                  # Side of the network's square input, in pixels
  color: false              # RGB if true, else grayscale
  fit: pad                  # Resize mode: pad, crop, stretch, ink (crop to the foreground) or ink+pad (both)

validate:                   # The data checks
  max_rejected: 0.1         # Fail if more than this fraction of the images is rejected
  min_images: 1             # Fail if a class has fewer valid images
  zip_encoding: null        # Encoding of the names in ZIP archives that are not UTF-8, such as cp932

split:                      # The split into support images (for training) and queries (for evaluation)
  roles: folders            # How classes become base, novel or val: folders (by directory), wordnet or random
  shots: 5                  # Support images per novel or val class (the rest are queries), or all
  held_out: 0.1             # Fraction of queries in base classes, and in every class with shots: all
  rotations: false          # Add each class rotated by 90, 180 and 270 degrees as three more classes
  # ---- No effect with split.roles: folders ----
  wordnet: {base: "n00021939", novel: "n00004258"}
  random: {base: 632, novel: 674, val: 88}

pretrain:                   # Learn the embedding on the base classes
  epochs: 8                 # Passes over the support images; 0 skips the training
  max_steps: null           # Maximum number of optimizer steps; null for no limit
  batch_size: 256           # Images per step
  optimizer: muon           # muon, adamw or sgd
  lr: 0.08                  # Peak learning rate of the network's weight matrices
  head_lr: 0.03             # Peak learning rate of the class weights and the scale
  margin: 0.1               # AM-Softmax margin m
  gor: 1.0                  # Weight lambda of the global orthogonal regularization (GOR)
  balance: false            # Sample each class equally often, whatever its image count
  frozen: 0                 # Fraction of the backbone's parameters to freeze, from the first layer on
  class_poses: upright      # Transformed copies as synthetic classes: upright (none), mirror, turns or all
  augment:                  # Limits of the random affine and elastic transforms
    rotate: 12              # Maximum rotation, in degrees
    scale: 0.18             # Maximum relative scaling of each axis
    shear: 0.18             # Maximum shear of each axis
    shift: 0.07             # Maximum translation, as a fraction of the image size
    elastic: 0              # Standard deviation of the elastic deformation, as a fraction of the image size
    flip: false             # Flip half of the images horizontally
  method: am-softmax        # am-softmax, cross-entropy (a linear head), or a baseline: pn, mn, pmn or r2d2
  backbone: compact         # compact, timm/NAME, torchvision/NAME, hf-hub:OWNER/NAME or a directory; join with +
  pretrained: false         # Start from the backbone's published weights
  width: 16                 # Channels of the compact backbone's first layer
  embedding_dim: 128        # Dimension d of the embedding; null for the backbone's own features
  scale: 16                 # Initial value of the learned logit scale s
  shrink: none              # Feature regularizer for cross-entropy: none, sgm, batch-sgm or l2
  choose_epoch: false       # Keep the epoch with the highest val top-1, instead of the last
  # ---- No effect with the compact backbone ----
  pooling: mean
  # ---- No effect with pretrain.shrink: none ----
  shrink_weight: 0.02
  # ---- No effect with pretrain.method: am-softmax ----
  episode: {shots: 1, queries: 1, confusable: false}

imprint:                    # Give each novel class the mean embedding of its support images
  views: upright            # Views whose embeddings are concatenated: upright, mirror, turns (rotations) or all
  base_weights: means       # Weights of the base classes: means (imprinted) or learned (from pretraining)
  whiten: false             # Whiten the embeddings with the within-class covariance
  balance: false            # Correct the bias against classes with few images
  hubs: 0                   # Strength of the hubness correction, for classes with many similar ones; 0 disables it
  # ---- No effect unless a pretrained network stays frozen ----
  network: auto

finetune:                   # Tune on the novel support images
  epochs: 3                 # Passes over the novel support images; 0 skips the training, as baselines do
  max_steps: null           # Maximum number of optimizer steps; null for no limit
  batch_size: 256           # Images per step
  optimizer: muon           # muon, adamw or sgd
  lr: 0.02                  # Peak learning rate of the network's weight matrices
  head_lr: 0.003            # Peak learning rate of the class weights and the scale
  margin: 0.1               # AM-Softmax margin m
  gor: 1.0                  # Weight lambda of the global orthogonal regularization (GOR)
  balance: false            # Sample each class equally often, whatever its image count
  frozen: 0                 # Fraction of the backbone's parameters to freeze, from the first layer on
  class_poses: upright      # Transformed copies as synthetic classes: upright (none), mirror, turns or all
  augment:                  # Limits of the random affine and elastic transforms
    rotate: 12              # Maximum rotation, in degrees
    scale: 0.18             # Maximum relative scaling of each axis
    shear: 0.18             # Maximum shear of each axis
    shift: 0.07             # Maximum translation, as a fraction of the image size
    elastic: 0              # Standard deviation of the elastic deformation, as a fraction of the image size
    flip: false             # Flip half of the images horizontally
  tune: network             # What is trained: network (with the class weights) or weights (only those)
  touch_up_steps: null      # A lower max_steps that applies while at least half of the classes are base classes
  touch_up_lr_factor: 1     # Multiplies lr and head_lr while at least half of the classes are base classes
  replay: 1.0               # Base images replayed per novel image, against forgetting, or all
  reimprint: true           # After tuning the network, replace the class weights with new class means
  restrain: false           # Weight interpolation: keep 1 - 1/n of the network's change, for n shots
  start: imprinted          # Initial class weights: imprinted or random
  # ---- No effect with finetune.tune: network ----
  hallucinate: {count: 0, centroids: 100, pairs: 40000, steps: 1000, mse_weight: 10}

evaluate:                   # Score both models on the queries, and calibrate the better one
  unknown_share: 0.2        # Expected fraction of unknown-class images; a higher value makes `known` stricter

promote:                    # Register the candidate; make it the champion if it passes the gate
  model_name: hffsl         # Name of the registered model and of the MLflow experiment
  tolerance: 1.0            # Points of top-1 that a candidate may lose to the champion, beyond noise
  crowding: 5.0             # Points that old classes may lose to new ones, beyond noise and ordinary growth

schedule:                   # Retraining under `hffsl up`
  cron: "*/5 * * * *"       # When to check for new data: minute, hour, day, month, weekday, in local time
  settle_seconds: 15        # Wait until nothing in data/ has changed for this long
  watch: true               # Also retrain as soon as data/ changes

workers:                    # Where the stages run; no change here reruns one
  device: auto              # Device for the stages pretrain to evaluate: auto, cpu, cuda or mps
  processes: 1              # Data-parallel training processes, one per GPU of the machine
  gpu_pool: null            # The Prefect work pool for pretrain to evaluate; null runs them where DVC runs
  cpu_pool: null            # The Prefect work pool for the other stages
  timeout_minutes: 1440     # Cancel a stage that has been queued or running on its pool for this long
  checkpoint_seconds: 30    # Interval between training checkpoints

study:                      # The papers' tables, from `hffsl study`
  budget: {pretrain: {max_steps: 600}, finetune: {max_steps: 100}}  # Overrides of the other settings during a study
