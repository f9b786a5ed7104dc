// Shared by the runtime and the driver, and read by inside.py.
struct counts {
    long launches;
    long waits;
    long captures;
    long devices;  // a bit for each device that got memory or work
};
extern struct counts null_counts;
int null_attribute(int which);
int null_launch(void);
