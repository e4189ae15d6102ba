from wdspipe.samples.box_styles import Written as Written
