# Att2all, trained as HAF is in Table 1.
extends: haf-xe
decoder: att2all
