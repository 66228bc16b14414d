"""COCO's 80 object categories, each followed by other words for it. Regular plurals need no entry."""

COCO_OBJECTS = """
person, people, man, men, woman, women, boy, girl, child, children, kid, baby, toddler, teenager, adult, guy, lady, \
male, female, teen, youth, infant, someone, couple, crowd, family, mother, father, player, rider, surfer, skier, \
skater, skateboarder, snowboarder, biker, cyclist, bicyclist, motorcyclist, driver, racer, climber, hiker, swimmer, \
runner, athlete, dancer, performer, musician, worker, chef, officer, soldier, student, spectator, pedestrian, batter, \
catcher, umpire, cowboy, jockey
bicycle, bike
car, automobile, taxi, cab, van, jeep, suv, sedan
motorcycle, motorbike, motor bike, dirt bike, moped, scooter
airplane, aeroplane, plane, jet, airliner, aircraft, passenger jet, passenger plane
bus
train, locomotive, tram, passenger train, train car
truck, lorry, pickup
boat, ship, canoe, kayak, sailboat, yacht, ferry, raft, jet ski
traffic light, traffic signal, stoplight, stop light
fire hydrant, hydrant
stop sign
parking meter
bench
bird, duck, goose, geese, gull, seagull, pigeon, parrot, owl, swan, eagle, baby bird
cat, kitten, kitty
dog, puppy, pup, terrier, poodle, retriever, labrador, collie, greyhound, bulldog, beagle, pit bull, hound, husky
horse, pony, foal, baby horse
sheep, lamb, baby sheep
cow, cattle, bull, calf, calves, ox, oxen, baby cow
elephant, baby elephant, adult elephant
bear, baby bear
zebra, baby zebra, adult zebra
giraffe, baby giraffe, adult giraffe
backpack, rucksack
umbrella, parasol
handbag, purse
tie, necktie, bow tie
suitcase, luggage
frisbee
skis, ski
snowboard
sports ball, ball
kite
baseball bat, bat
baseball glove, mitt
skateboard
surfboard
tennis racket, racket, racquet
bottle
wine glass, wineglass
cup, mug
fork
knife, knives
spoon
bowl
banana
apple
sandwich, burger, hamburger
orange, oranges
broccoli
carrot
hot dog, hotdog
pizza
donut, doughnut
cake, cupcake
chair, stool
couch, sofa
potted plant, houseplant
bed
dining table, table, desk
toilet, toilet bowl
tv, television, monitor
laptop
mouse, mice
remote, remote control
keyboard
cell phone, phone, cellphone, smartphone
microwave, microwave oven
oven, stove
toaster
sink
refrigerator, fridge
book
clock
vase
scissors
teddy bear
hair drier, hair dryer
toothbrush
"""
# In a caption these are usually a colour or part of another thing's name, so only their other forms count.
NOT_OBJECTS = ("orange", "train track", "train station", "bus stop", "ski slope", "ski lift", "baby goat", "water ski")
