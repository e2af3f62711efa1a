"""MindSpore's and Paddle's spellings, translated onto Feedline. Neither framework is needed."""
