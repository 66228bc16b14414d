# Table 2, row 1: XE only. The whole table uses the CNN-RNN policy.
extends: pretrain-xe
decoder: cnn-rnn
