seed: 0
steps: 800                # A step translates a batch of sentences, and then learns from memory.

# The task
training_sentences: 4000
validation_sentences: 200
sentences_per_step: 16

# Exploration: the chance of a random word falls in a straight line.
epsilon_start: 0.5
epsilon_end: 0.1
epsilon_steps: 300

# Q-learning
width: 24                 # Of the network.
memory_capacity: 10000    # In transitions, each of which is one word.
updates_per_step: 3
batch_size: 128
discount: 0.4
sync_every: 10            # Steps between copies of the policy network to the target network.
learning_rate: 0.002
learning_rate_half_life: 400

# Checkpoints
validate_every: 50
rank_by: bleu             # Or loss, or perplexity.
keep_best: 2
