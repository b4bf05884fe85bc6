train: images/train
val: images/val
names: [circle, square, triangle]
