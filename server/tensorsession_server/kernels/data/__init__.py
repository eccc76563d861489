"""tf.data, the record formats that it reads, and the ops that parse records."""
